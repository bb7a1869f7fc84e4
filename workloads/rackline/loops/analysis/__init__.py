"""Static dependence analysis of a loop body by abstract interpretation. The body is never executed."""
