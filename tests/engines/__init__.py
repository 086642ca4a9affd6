"""Each training engine's real package, on CPU ranks. `make test-engines` installs them and runs one file for each."""
