"""Runs many requests on one model: pages, the scheduler, steps and sampling."""
