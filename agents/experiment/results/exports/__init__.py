"""Policies as files that run without Shoal, on a batch of any size.

`artifacts` writes both kinds. `onnx_graph` and `onnx_rules` translate a jaxpr into ONNX.
"""
