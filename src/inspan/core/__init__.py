"""What every process shares: settings, errors, deadlines, messages and a model's structure."""
