const NEAR_END = 32; // This is in CSS pixels.

// Keeps the end of `content` in view until the reader scrolls up. A change of size never counts as
// that, whether it comes from new text, from Settings or from hiding the tab. The result is a
// function that goes back to the end.
export function follow(scroller, content, jumpButton) {
  let isFollowing = true;
  let top = 0;

  function settle() {
    jumpButton.hidden = isFollowing;
    if (!scroller.clientHeight) return;
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  }

  function toEnd() {
    isFollowing = true;
    settle();
  }

  scroller.addEventListener("scroll", () => {
    if (!scroller.clientHeight) return;
    const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    if (scroller.scrollTop < top && below > 2) isFollowing = false;
    else if (below < NEAR_END) isFollowing = true;
    top = scroller.scrollTop;
    jumpButton.hidden = isFollowing;
  });
  jumpButton.addEventListener("click", () => {
    toEnd();
    scroller.focus();
  });
  const observer = new ResizeObserver(settle);
  observer.observe(scroller);
  observer.observe(content);
  return toEnd;
}
