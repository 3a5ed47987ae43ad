"""What every backend shares whose nodes are reached by running bash on them."""
