"""What a node offers, given its devices. The merge ends with this, and clients can repeat it."""
