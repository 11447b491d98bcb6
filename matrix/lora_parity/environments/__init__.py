"""From pins to locks: releases, quirks, resolving and layers."""
