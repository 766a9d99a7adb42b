import torch

from fedssl.runtime.products import quick_products


def test_quick_products_keep_float32s_accuracy_and_the_users_setting():
    for rows, inner, columns in [(20, 30, 40), (700, 384, 1536), (64, 4096, 64)]:
        a, b = torch.randn(rows, inner), torch.randn(inner, columns)
        with quick_products():
            products = [a @ b, torch.nn.functional.linear(a, b.T), (a[None] @ b[None])[0]]
        for product in products:
            assert (product - a.double() @ b.double()).abs().max() < 1e-5 * inner**0.5
    assert torch.get_float32_matmul_precision() == "highest"
