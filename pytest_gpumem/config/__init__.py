"""What a run and its tests ask for: options, ini keys and markers."""
