"""All that depends on the hardware. `plain.Backend` has the operations, and each platform's file its overrides."""
