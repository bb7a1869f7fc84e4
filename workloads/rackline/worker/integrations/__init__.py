"""Patches that make other launchers and trainers start the planned world, one module for each.

A patch takes the ProcessContext and the third-party module that has just been imported.
"""
