"""What someone with only the edit role can do, in a namespace that enforces `restricted` Pod Security."""
