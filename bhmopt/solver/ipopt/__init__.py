"""Running Ipopt on a compiled problem: backends, options, scaling, further attempts and the verdict."""
