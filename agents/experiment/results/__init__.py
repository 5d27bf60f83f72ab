"""What users get back: runs and their ranking, policies, new evaluations, videos and exports."""
