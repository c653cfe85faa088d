"""The second-visit exam: does a memory find itself in the map of an earlier walk, and only there?"""
