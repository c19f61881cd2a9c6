"""The release number, read by the build and written into manifests."""

VERSION = "0.1.0"
