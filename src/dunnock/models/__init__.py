"""Networks, written once against `Ops`, and the families that build them from files."""
