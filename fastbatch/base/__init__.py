"""What every layer needs: checks of arguments, memory, the choice of a backend, host indices."""
