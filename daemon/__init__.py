"""The refresh daemon: supervision, recovery, sweeps, retention and callbacks."""
