// Everything in `data` is a string, which Typst never reads as markup.
#let data = json(bytes(sys.inputs.data))
#let faint = luma(95)
#let rule = 0.5pt + luma(190)
#let label(words) = text(size: 8.5pt, fill: faint, tracking: 0.04em, upper(words))
#let code(words) = raw(words)
#let section(title, body, whole: true) = block(above: 1.6em, breakable: not whole)[
  #block(sticky: true, below: 0.8em, label(title)) #body
]
// A word that is wider than its column may break anywhere.
#let party(words) = { show regex("\\S{30}"): it => it.text.clusters().join(sym.zws); words }

#set document(title: data.title + " " + data.name, date: none)
#set text(size: 10.5pt, number-type: "lining", number-width: "tabular")
#show raw: set text(size: 8.5pt)
#set page(paper: "a4", margin: (x: 2cm, y: 2.2cm), footer: context text(size: 8.5pt, fill: faint)[
  #data.title #data.name #h(1fr) Page #counter(page).display("1 of 1", both: true)
])

#grid(
  columns: (1fr, auto),
  text(size: 26pt, weight: "bold", data.title),
  grid(columns: 2, column-gutter: 1.2em, row-gutter: 0.6em, align: horizon,
    ..data.facts.map(fact => (label(fact.first()), fact.last())).flatten()),
)
#v(1em)
#grid(columns: (1fr, 1fr), column-gutter: 2em, row-gutter: 0.7em, label("From"), label("To"), party(data.seller), party(data.buyer))
#v(1.2em)

#table(
  columns: (auto, 1fr, auto, auto, auto),
  align: (left, left, right, right, right),
  stroke: (bottom: rule, rest: none),
  inset: (x: 6pt, y: 5.5pt),
  table.header(..("Machine", "Used within (UTC)", "GPU-hours", "Rate", "Amount").map(label)),
  ..data.lines.flatten(),
)
#align(right, block(breakable: false, table(
  columns: (auto, 8em),
  align: (left, right),
  stroke: none,
  inset: (x: 6pt, y: 4pt),
  ..data.sums.flatten(),
  table.hline(stroke: rule),
  ..data.total.map(strong),
  ..if data.account.len() > 0 { (..data.account.flatten(), table.hline(stroke: rule), ..data.toPay.map(strong)) },
)))

#if data.notes.len() > 0 { section("Changes to earlier invoices", data.notes.join(linebreak()), whole: false) }
#section("Terms", whole: false)[#data.terms.join(linebreak()) \ Amounts are in US dollars. Each line is rounded down to the cent.]
#if data.isCredit { section("How you get this back")[
  This note lowers what is due on the invoice. If you have already paid, the money is taken back from the machines'
  next income. It then pays your open invoices, or can be refunded to #code(data.refundTo).
] } else { section("How to pay")[
  Transfer the stablecoin to your deposit address, which is the same for all invoices under this agreement.
  Send only this token, and only on this chain.
  #grid(columns: 2, column-gutter: 1.2em, row-gutter: 0.6em, align: horizon,
    [Deposit address], strong(code(data.deposit)),
    [Stablecoin], code(data.token),
    [Chain id], code(data.chain),
    [Refunds go to], code(data.refundTo),
  )
  From a wallet or a Safe, you can also use #code(data.pay).
] }
#section("How to check")[
  Every line comes from signed meter records that are anchored on the chain. To recompute this document, and to
  confirm its deposit address, run #code(data.check). You can also give that JSON file to
  Sledger's check page, in a browser. The sender can give you the gateway's address. Take the deployment file,
  which both need, from someone else that you trust.
  #grid(columns: 2, column-gutter: 1.2em, row-gutter: 0.6em, align: horizon,
    [Ledger], code(data.ledger),
    [Your tenantRef], code(data.tenantRef),
  )
]
