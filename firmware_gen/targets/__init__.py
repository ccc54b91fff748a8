"""The targets of a build: boards, their processor architectures, their SDKs and their toolchains."""
