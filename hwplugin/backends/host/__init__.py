"""Any Linux CPU, with torch and gloo."""
