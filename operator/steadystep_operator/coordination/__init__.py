"""The membership of one job, over its agents. Knows neither pods nor processes."""
