import com.ibm.icu.text.CollationElementIterator;
import com.ibm.icu.text.Collator;
import com.ibm.icu.text.RuleBasedCollator;
import com.ibm.icu.text.UnicodeSet;
import com.ibm.icu.util.ULocale;

/** Prints each character and contraction of ICU's root collation, and its collation elements. */
public class Elements {
    public static void main(String[] arguments) throws Exception {
        RuleBasedCollator root = (RuleBasedCollator) Collator.getInstance(ULocale.ROOT);
        UnicodeSet units = new UnicodeSet();
        root.getContractionsAndExpansions(units, null, true);
        units.addAll(new UnicodeSet("[^[:Cn:][:Co:][:Cs:]]"));
        StringBuilder lines = new StringBuilder();
        for (String unit : units) {
            unit.codePoints().forEach(point -> lines.append(point).append(' '));
            lines.append(';');
            CollationElementIterator elements = root.getCollationElementIterator(unit);
            for (int one; (one = elements.next()) != CollationElementIterator.NULLORDER; ) {
                lines.append(' ').append(Integer.toUnsignedString(one));
            }
            lines.append('\n');
        }
        System.out.print(lines);
    }
}
