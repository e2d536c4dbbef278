"""The gateway: HTTP dialects, prompt formats, parsers and routing."""
