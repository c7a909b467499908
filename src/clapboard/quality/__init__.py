"""Quality assessment: dataset checks, their HTML report, and the inspection of recordings."""
