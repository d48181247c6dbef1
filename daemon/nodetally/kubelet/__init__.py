"""What the daemon and the adapters know of a kubelet: its messages, sockets and device ids."""
