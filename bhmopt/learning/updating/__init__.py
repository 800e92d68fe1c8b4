"""What a fit keeps so that `update` can repeat it with more rows: its data, options and priors."""
