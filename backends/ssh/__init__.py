"""Runs jobs on machines that are reached over SSH."""

import warnings

# Importing asyncssh names a key type that cryptography has deprecated. No user can act on that.
warnings.filterwarnings("ignore", message="DSA is deprecated", module=r"asyncssh\.")
