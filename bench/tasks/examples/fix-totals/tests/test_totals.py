import unittest

from totals import total_cents


class Totals(unittest.TestCase):
    def test_cents_count(self):
        self.assertEqual(total_cents("1.10\n0.29\n"), 139)

    def test_empty_lines_do_not(self):
        self.assertEqual(total_cents("1\n\n2\n"), 300)
