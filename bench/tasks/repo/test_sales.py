import unittest

import sales


class Best(unittest.TestCase):
    def test_the_largest_total_wins(self):
        self.assertEqual(sales.best([("north", 2), ("south", 3), ("north", 2)]), "north")

    def test_one_region_wins_alone(self):
        self.assertEqual(sales.best([("east", 1)]), "east")
