"""What keeps one replica serving: its processes, its restarts and its draining."""
