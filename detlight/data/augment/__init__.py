"""Random changes to a training sample, which move its pixels and its labels together."""
