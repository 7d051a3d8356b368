"""What jobs ask for, what nodes and quotas have left, and the loop that shares it out."""
