"""From pins to environments: releases, quirks, locks, layers, and the runtimes that build them."""
