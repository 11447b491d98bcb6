"""How far two sides' scores lie apart, and how much of that is rounding."""
