"""The code of `scripts/gpu-check`. A check is a function that yields lines of the final table."""
