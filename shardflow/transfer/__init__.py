"""Plans, their execution in fixed memory, and publishing. `stages` is the way in."""
