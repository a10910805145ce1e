"""The 310P (Atlas 300I Duo), where it differs from the other chips. It computes in float16."""
