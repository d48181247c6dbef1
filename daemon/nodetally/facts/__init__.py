"""Plain data: what the sources report to the merge, and what one merge leaves for the next."""
