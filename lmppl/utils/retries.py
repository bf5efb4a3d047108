"""The retry policy of HTTP requests, both to model servers and to data servers."""

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16)  # the delay before each retry
RETRYABLE_STATUS_CODES = (408, 409, 425, 429, 500, 502, 503, 504)
