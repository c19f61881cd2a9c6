"""FSDP's rank files: one `torch.save` file for each rank, as verl and plain FSDP jobs write them.

A role is one model of a run, such as the actor or the critic. It has a folder of rank files in each step's folder.
"""
