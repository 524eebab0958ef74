"""The formats of a snapshot, which the ranks and the launcher share."""
