"""ODE: training on streams, and planning their storage."""
