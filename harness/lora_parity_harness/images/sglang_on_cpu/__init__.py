"""SGLang imports each module of this package after its own processors, if a variable names the package."""
