"""Where revisions live: the Hub, or plain folders."""
