"""What every layer above shares: plain CSR, dense operands, dtypes, patterns and threads."""
