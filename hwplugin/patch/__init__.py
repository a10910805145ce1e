"""All that hwplugin installs into vLLM and torch. Importing this package changes nothing."""
