# For the scripts that set up another Python in the folder $home: takes its lock, and gives `once`.
mkdir -p "$home"
exec 9>"$home/lock"
flock 9

# once STEP FILE...: run the step again whenever one of the files has changed.
once() {
    local stamp=$home/$1.done digest
    digest=$(cat "${@:2}" | sha256sum)
    [[ -e $stamp && $(<"$stamp") == "$digest" ]] && return
    rm -f "$stamp"
    "$1" >&2 9>&-
    echo "$digest" >"$stamp"
}
