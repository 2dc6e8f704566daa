"""Units of time. Timestamps and durations are in seconds throughout."""

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR

# Epoch values from which the unit is milliseconds, microseconds and nanoseconds. 10**11 seconds is in the year 5138.
TIME_UNIT_THRESHOLDS = (10**11, 10**14, 10**17)
