"""What the commands do and decide. They run outside the daemon, and print nothing."""
