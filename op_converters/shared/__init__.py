"""Helpers of the converters. No operator is registered here."""
