"""Plain values that every other part uses, and the files that hold them."""
