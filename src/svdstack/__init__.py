"""From a rating competition's files to a blended leaderboard submission."""
