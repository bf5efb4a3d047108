"""Models behind an OpenAI-compatible server, such as vLLM or SGLang."""
